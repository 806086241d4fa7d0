#pragma once

// What the manual's snippets take for granted. It is compiled, and never linked.

#include <heddle/heddle.h>
#include <torch/torch.h>

#include <future>
#include <iostream>
#include <mutex>

struct NetImpl : torch::nn::Module {
  torch::Tensor forward(torch::Tensor input);
};
TORCH_MODULE(Net);
using Gpt = Net;
using Block = Net;

extern heddle::Fabric fabric;
extern heddle::Module<NetImpl> model, target_network;
extern heddle::Optimizer<torch::optim::Adam> optimizer;
extern heddle::TensorDataset<> dataset, held_out;
extern heddle::DataLoader<torch::data::Example<>> loader;
extern heddle::State state;
extern std::vector<Block> blocks;
extern torch::Tensor x, ids, mask, inputs, targets, loss, weight;
extern int i, step, epoch, epochs;
void my_kernel(const float* weight);
