#include "call.h"

#include <atomic>
#include <climits>
#include <mutex>
#include <system_error>
#include <thread>

namespace nestling {
namespace {

constexpr double kOperationsWorthThreads = 2e5;

struct Team {
  Index tasks;
  const std::function<void(Index, Scratch&)>& work;
  std::atomic<Index> next{0};
  std::mutex mutex{};
  std::exception_ptr failure{};

  static void serve(void* self) {
    Team& team = *static_cast<Team*>(self);
    thread_local Scratch scratch;
    FlushDenormals flush;
    try {
      for (Index task; (task = team.next++) < team.tasks;) {
        Scratch::Scope scope(scratch);
        team.work(task, scratch);
      }
    } catch (...) {
      std::lock_guard<std::mutex> lock(team.mutex);
      team.failure = std::current_exception();
    }
    scratch.trim();
  }

  void run_on_own_threads(Index count) {
    std::vector<std::thread> helpers;
    helpers.reserve(count);
    try {
      for (Index i = 1; i < count; ++i) helpers.emplace_back(serve, this);
    } catch (const std::system_error&) {  // The threads that did start share the work.
    }
    serve(this);
    for (std::thread& helper : helpers) helper.join();
  }
};

}  // namespace

void Call::run(const std::string& kernel) const {
  static const std::map<std::string, void (*)(const Call&)> kernels = {
      {"scan", scan},
      {"scan_backward", scan_backward},
      {"deep", deep},
      {"deep_backward", deep_backward},
      {"conv", conv},
      {"conv_backward", conv_backward},
      {"rms_norm", rms_norm},
      {"rms_norm_backward", rms_norm_backward},
      {"swiglu", swiglu},
      {"swiglu_backward", swiglu_backward},
      {"cross_entropy", cross_entropy},
      {"cross_entropy_backward", cross_entropy_backward},
      {"cross_entropy_in_place", cross_entropy_in_place},
      {"softmax_summary", softmax_summary},
      {"top_k", top_k},
      {"transpose", transpose_matrix},
      {"window_attention", window_attention},
      {"window_attention_backward", window_attention_backward},
      {"int8_quantise", int8_quantise},
      {"int8_linear", int8_linear},
      {"int8_linear_transposed", int8_linear_transposed},
      {"decode", decode},
      {"decode_trained", decode_trained},
      {"few_rows_linear", few_rows_linear},
  };
  kernels.at(kernel)(*this);
}

const Array& Call::array(const std::string& name) const {
  const auto found = arrays.find(name);
  if (found == arrays.end()) throw std::invalid_argument("the kernel needs " + name);
  return found->second;
}

int Call::features(const std::string& name, size_t axis) const {
  const Index count = size(name, axis);
  if (count < 1 || count % kLanes || count > INT_MAX / 2) throw std::invalid_argument(name + " is not whole vectors");
  return int(count);
}

void* Call::find(const std::string& name, Type type, const Shape& expected) const {
  if (std::count(expected.begin(), expected.end(), 0)) return nullptr;  // Empty arrays are not passed.
  const Array& found = array(name);
  if (found.shape != expected) throw std::invalid_argument(name + " has the wrong shape");
  if (found.type != type) throw std::invalid_argument(name + " has the wrong dtype");
  return found.data;
}

float* Call::floats(const std::string& name, const Shape& shape) const {
  return static_cast<float*>(find(name, Type::kFloat32, shape));
}

float* Call::optional_floats(const std::string& name, const Shape& shape) const {
  return has(name) ? floats(name, shape) : nullptr;
}

int64_t* Call::integers(const std::string& name, const Shape& shape) const {
  return static_cast<int64_t*>(find(name, Type::kInt64, shape));
}

int8_t* Call::bytes(const std::string& name, const Shape& shape) const {
  return static_cast<int8_t*>(find(name, Type::kInt8, shape));
}

uint16_t* Call::bfloat16s(const std::string& name, const Shape& shape) const {
  return static_cast<uint16_t*>(find(name, Type::kBfloat16, shape));
}

const bool* Call::optional_flags(const std::string& name, const Shape& shape) const {
  return has(name) ? static_cast<const bool*>(find(name, Type::kBool, shape)) : nullptr;
}

void Call::parallel(Index tasks, double operations, const std::function<void(Index, Scratch&)>& work) const {
  Team team{tasks, work};
  if (threads < 2 || tasks < 2 || operations < kOperationsWorthThreads) {
    Team::serve(&team);
  } else if (openmp_entry) {
    // Always the full count: a smaller team would make the runtime end threads that torch needs again.
    reinterpret_cast<void (*)(void (*)(void*), void*, unsigned, unsigned)>(openmp_entry)(Team::serve, &team, threads,
                                                                                         0);
  } else {
    team.run_on_own_threads(std::min<Index>(threads, tasks));
  }
  if (team.failure) std::rethrow_exception(team.failure);
}

}  // namespace nestling
