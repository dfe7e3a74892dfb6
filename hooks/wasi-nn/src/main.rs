//! Usage: host guest.wat model.pt 0.5 -1 2

use wasmtime::{bail, Engine, Linker, Memory, MemoryType, Module, Result, Store};
use wasmtime_wasi_nn::witx::{add_to_linker, WasiNnCtx};

/// The guest keeps the memory below this address for itself.
const INPUT: usize = 1 << 16;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [guest, model, numbers @ ..] = &arguments[..] else {
        bail!("usage: host GUEST MODEL NUMBER...");
    };
    let mut data = Vec::new();
    for text in numbers {
        data.extend(text.parse::<f32>()?.to_le_bytes());
    }
    let input_size = data.len();
    data.extend(std::fs::read(model)?);

    let engine = Engine::default();
    let (backends, registry) = wasmtime_wasi_nn::preload(&[])?;
    let mut store = Store::new(&engine, WasiNnCtx::new(backends, registry));
    let pages = (INPUT + data.len()).div_ceil(1 << 16).try_into()?;
    let memory = Memory::new(&mut store, MemoryType::new(pages, None))?;
    memory.write(&mut store, INPUT, &data)?;

    let mut linker = Linker::new(&engine);
    add_to_linker(&mut linker, |context| context)?;
    linker.define(&store, "host", "memory", memory)?;
    let instance = linker.instantiate(&mut store, &Module::from_file(&engine, guest)?)?;
    let infer = instance.get_typed_func::<(u32, u32, u32, u32), (u32, u32)>(&mut store, "infer")?;
    let [input, count, model, model_size] =
        [INPUT, numbers.len(), INPUT + input_size, data.len() - input_size].map(|number| number as u32);
    let (output, size) = infer.call(&mut store, (input, count, model, model_size))?;

    let (values, _) = memory.data(&store)[output as usize..][..size as usize].as_chunks();
    println!("{:?}", values.iter().copied().map(f32::from_le_bytes).collect::<Vec<_>>());
    Ok(())
}
