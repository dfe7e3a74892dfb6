;; Runs a TorchScript model on a vector of f32, through wasi-nn. It uses these addresses:
;;   0 the model's address and size    8 the graph      12 the execution context
;;  16 the input's one dimension      20 the tensor     40 the output's size      64 the output
(module
  (import "wasi_ephemeral_nn" "load" (func $load (param i32 i32 i32 i32 i32) (result i32)))
  (import "wasi_ephemeral_nn" "init_execution_context" (func $init (param i32 i32) (result i32)))
  (import "wasi_ephemeral_nn" "set_input" (func $set_input (param i32 i32 i32) (result i32)))
  (import "wasi_ephemeral_nn" "compute" (func $compute (param i32) (result i32)))
  (import "wasi_ephemeral_nn" "get_output" (func $get_output (param i32 i32 i32 i32 i32) (result i32)))
  (import "host" "memory" (memory 1))
  (export "memory" (memory 0))

  (func $check (param $error i32)
    (if (local.get $error) (then unreachable)))

  ;; Returns the output's address, and its size in bytes.
  (func (export "infer")
    (param $input i32) (param $count i32) (param $model i32) (param $model_size i32) (result i32 i32)
    (local $context i32)

    (i32.store (i32.const 0) (local.get $model))
    (i32.store (i32.const 4) (local.get $model_size))
    (call $check
      (call $load (i32.const 0) (i32.const 1) (i32.const 3 (;pytorch;)) (i32.const 0 (;cpu;)) (i32.const 8)))
    (call $check (call $init (i32.load (i32.const 8)) (i32.const 12)))
    (local.set $context (i32.load (i32.const 12)))

    ;; A tensor is a list of dimensions, a type, and a list of bytes.
    (i32.store (i32.const 16) (local.get $count))
    (i32.store (i32.const 20) (i32.const 16))
    (i32.store (i32.const 24) (i32.const 1))
    (i32.store (i32.const 28) (i32.const 1 (;f32;)))
    (i32.store (i32.const 32) (local.get $input))
    (i32.store (i32.const 36) (i32.mul (local.get $count) (i32.const 4)))
    (call $check (call $set_input (local.get $context) (i32.const 0) (i32.const 20)))

    (call $check (call $compute (local.get $context)))
    (call $check
      (call $get_output (local.get $context) (i32.const 0) (i32.const 64) (i32.const 65472) (i32.const 40)))
    (i32.const 64)
    (i32.load (i32.const 40))))
