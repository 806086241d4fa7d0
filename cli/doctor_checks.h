#pragma once

#include <heddle/fabric.h>

#include <functional>
#include <string>

/// The parts of `heddle doctor` that make the job work. Each is collective, and throws if a result is wrong.

using Report = std::function<void(std::string_view topic, const std::string& finding)>;

/// Times the transfers that training makes, at the sizes that it makes them.
void time_collectives(const heddle::Fabric& fabric, const Report& report);

/// Trains a small model for a few steps, and compares it with one process that takes all ranks' batches.
void test_training(heddle::Fabric& fabric, const char* strategy, const Report& report);
