//! Usage: infer model.pt 0.5 -1 2

use tch::{CModule, Tensor};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let model = CModule::load(arguments.next().ok_or("usage: infer MODEL NUMBER...")?)?;
    let input = arguments.map(|text| text.parse()).collect::<Result<Vec<f32>, _>>()?;

    let output = tch::no_grad(|| model.forward_ts(&[Tensor::from_slice(&input)]))?;
    println!("{:?}", Vec::<f32>::try_from(output)?);
    println!("CUDA is {}", if tch::utils::has_cudart() { "linked" } else { "not linked" });
    Ok(())
}
