//! Usage: infer model.pt 0.5 -1 2

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let bytes = std::fs::read(arguments.next().ok_or("usage: infer MODEL NUMBER...")?)?;
    let input = arguments.map(|text| text.parse()).collect::<Result<Vec<f32>, _>>()?;

    let mut model = backend::Model::load(&bytes)?;
    model.set_input(&input)?;
    model.compute()?;
    println!("{:?}", model.output());
    println!("CUDA is {}", if backend::has_cuda() { "linked" } else { "not linked" });
    Ok(())
}
