//! A TorchScript inference back end: load from bytes, set an input, compute, read the output.

use std::ffi::{c_void, CStr};
use std::os::raw::c_char;

extern "C" {
    fn model_load(bytes: *const u8, size: usize, model: *mut *mut c_void) -> *const c_char;
    fn model_set_input(model: *mut c_void, values: *const f32, count: usize) -> *const c_char;
    fn model_compute(model: *mut c_void) -> *const c_char;
    fn model_output(model: *const c_void, count: *mut usize) -> *const f32;
    fn model_free(model: *mut c_void);
    fn torch_has_cuda() -> bool;
}

pub struct Model(*mut c_void);

impl Model {
    pub fn load(bytes: &[u8]) -> Result<Self, String> {
        let mut model = std::ptr::null_mut();
        checked(unsafe { model_load(bytes.as_ptr(), bytes.len(), &mut model) })?;
        Ok(Self(model))
    }

    pub fn set_input(&mut self, values: &[f32]) -> Result<(), String> {
        checked(unsafe { model_set_input(self.0, values.as_ptr(), values.len()) })
    }

    pub fn compute(&mut self) -> Result<(), String> {
        checked(unsafe { model_compute(self.0) })
    }

    pub fn output(&self) -> &[f32] {
        let mut count = 0;
        let values = unsafe { model_output(self.0, &mut count) };
        if count == 0 {
            return &[];
        }
        unsafe { std::slice::from_raw_parts(values, count) }
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        unsafe { model_free(self.0) }
    }
}

pub fn has_cuda() -> bool {
    unsafe { torch_has_cuda() }
}

fn checked(problem: *const c_char) -> Result<(), String> {
    if problem.is_null() {
        return Ok(());
    }
    Err(unsafe { CStr::from_ptr(problem) }.to_string_lossy().into_owned())
}
