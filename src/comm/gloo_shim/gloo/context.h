#pragma once

// LibTorch ships ProcessGroupGloo.hpp without the Gloo headers it includes. That class holds Gloo's types only through
// smart pointers, so declaring what its inline members mention leaves its layout intact. Only gloo_network.cpp uses
// this folder, and it must never use GlooStore or those inline members.

#include <chrono>
#include <string>
#include <vector>

// NOLINTBEGIN
namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};

namespace transport {
class Device;
class UnboundBuffer {};
}  // namespace transport

namespace rendezvous {
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string& key, const std::vector<char>& value) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const std::vector<std::string>& keys) = 0;
  virtual void wait(const std::vector<std::string>& keys, const std::chrono::milliseconds& timeout) = 0;
};
}  // namespace rendezvous

}  // namespace gloo
// NOLINTEND
