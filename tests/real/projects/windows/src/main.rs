//! As multiply.c. It has no `std`, which would need the libraries of Microsoft's SDK.
#![no_std]
#![no_main]

type Tensor = *mut u8;

extern "C" {
    fn aoti_torch_create_tensor_from_blob(
        data: *mut f32, rank: i64, sizes: *const i64, strides: *const i64, offset: i64,
        kind: i32, device: i32, index: i32, tensor: *mut Tensor,
    ) -> i32;
    fn aoti_torch_mm_out(out: Tensor, left: Tensor, right: Tensor) -> i32;
    fn aoti_torch_dtype_float32() -> i32;
    fn aoti_torch_device_type_cpu() -> i32;
    fn ExitProcess(status: i32) -> !;
}

#[no_mangle]
static _fltused: i32 = 0;

unsafe fn matrix(numbers: *mut f32) -> Tensor {
    let mut tensor = core::ptr::null_mut();
    let (kind, device) = (aoti_torch_dtype_float32(), aoti_torch_device_type_cpu());
    aoti_torch_create_tensor_from_blob(numbers, 2, [2, 2].as_ptr(), [2, 1].as_ptr(), 0, kind, device, 0, &mut tensor);
    tensor
}

#[no_mangle]
unsafe extern "C" fn start() -> ! {
    let (mut left, mut right, mut product) = ([1., 2., 3., 4.], [5., 6., 7., 8.], [0.; 4]);
    aoti_torch_mm_out(matrix(product.as_mut_ptr()), matrix(left.as_mut_ptr()), matrix(right.as_mut_ptr()));
    ExitProcess((product[0] + product[1] + product[2] + product[3]) as i32)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe { ExitProcess(1) }
}
