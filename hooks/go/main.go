// Command sum adds up some numbers with libtorch.
package main

// #cgo pkg-config: libtorch
// #include "shim.h"
import "C"

import "fmt"

func main() {
	numbers := []C.float{1, 2, 3.5}
	fmt.Println("sum", C.shim_sum(&numbers[0], C.long(len(numbers))))
	if C.shim_has_cuda() != 0 {
		fmt.Println("CUDA is linked")
	} else {
		fmt.Println("CUDA is not linked")
	}
}
