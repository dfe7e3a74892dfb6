// What a lean prefix must be able to do: random numbers, matmul, convolution, backward and an optimiser step.
#include <torch/torch.h>

#include <iostream>

int main(int, char** argv) {
  const torch::Device device(argv[1]);
  torch::manual_seed(0);
  const auto images = torch::randn({16, 3, 8, 8}, device), targets = torch::rand({16, 1}, device);
  const auto square = torch::randn({32, 32}, device);
  TORCH_CHECK(torch::allclose(square.matmul(square).cpu(), square.cpu().matmul(square.cpu()), 1e-2, 1e-2));

  torch::nn::Sequential model(torch::nn::Conv2d(3, 4, 3), torch::nn::ReLU(), torch::nn::Flatten(),
                              torch::nn::Linear(4 * 6 * 6, 1));
  model->to(device);
  torch::optim::AdamW optimiser(model->parameters(), 0.01);
  float first = 0, last = 0;
  for (int step = 0; step < 100; ++step) {
    optimiser.zero_grad();
    const auto loss = torch::mse_loss(model->forward(images), targets);
    loss.backward();
    optimiser.step();
    last = loss.item<float>();
    first = step ? first : last;
  }
  TORCH_CHECK(last < first / 10, "the loss went from ", first, " to ", last);
  std::cout << "trained on " << device.type() << "\n";
}
