// Runs a model that AOTInductor compiled: run_model model.pt2 0.5 -1 2
#include <ATen/ops/tensor.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdio>
#include <string>
#include <vector>

int main(int count, char** words) try {
  if (count != 5) {
    std::fputs("usage: run_model MODEL.pt2 X Y Z\n", stderr);
    return 2;
  }
  std::vector<float> numbers{std::stof(words[2]), std::stof(words[3]), std::stof(words[4])};

  torch::inductor::AOTIModelPackageLoader model(words[1]);
  at::Tensor output = model.run({at::tensor(numbers).unsqueeze(0)}).at(0)[0];
  std::printf("[%.9g, %.9g]\n", output[0].item<double>(), output[1].item<double>());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
