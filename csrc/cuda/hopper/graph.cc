// The graph is built node by node, and not captured from a stream: while a capture lasts, any other
// thread of the program would fail to synchronise the device.
#include "cuda/hopper/hopper.h"
#include "cuda/kernels/runtime.h"

namespace fused_vit::cuda::hopper {
namespace {

#if CUDART_VERSION < 13000
constexpr auto add_edges = cudaGraphAddDependencies_v2;
#else
constexpr auto add_edges = cudaGraphAddDependencies;
#endif

// Kernels that run one after the other.
class Chain {
 public:
  Chain() { check(cudaGraphCreate(&graph_, 0)); }
  Chain(const Chain&) = delete;
  ~Chain() { cudaGraphDestroy(graph_); }

  void add(void* kernel, const Grid& grid, const void* job) {
    void* arguments[] = {const_cast<void*>(job)};  // which are copied
    cudaKernelNodeParams launch{};
    launch.func = kernel;
    launch.gridDim = grid.blocks;
    launch.blockDim = dim3(grid.threads);
    launch.sharedMemBytes = static_cast<unsigned>(grid.shared_bytes);
    launch.kernelParams = arguments;
    cudaGraphNode_t node;
    check(cudaGraphAddKernelNode(&node, graph_, nullptr, 0, &launch));
    if (grid.cluster > 1) {
      cudaKernelNodeAttrValue value{};
      value.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
      check(cudaGraphKernelNodeSetAttribute(node, cudaKernelNodeAttributeClusterDimension, &value));
    }
    cudaGraphEdgeData edge{};
    if (grid.overlaps) {
      edge.from_port = cudaGraphKernelNodePortProgrammatic;
      edge.type = cudaGraphDependencyTypeProgrammatic;
    }
    if (last_) check(add_edges(graph_, &last_, &node, &edge, 1));
    last_ = node;
  }

  Replay instantiate() const {
    cudaGraphExec_t executable;
    check(cudaGraphInstantiateWithFlags(&executable, graph_, 0));
    const std::shared_ptr<CUgraphExec_st> owner(executable, [](cudaGraphExec_t unused) {
      const BesideCaptures scope;
      cudaGraphExecDestroy(unused);  // one that is running is freed when it ends
    });
    return [owner](cudaStream_t stream) { check(cudaGraphLaunch(owner.get(), stream)); };
  }

 private:
  cudaGraph_t graph_;
  cudaGraphNode_t last_ = nullptr;
};

class Recording final : public Recorder {
 public:
  Recording() { active = this; }
  ~Recording() { active = nullptr; }

  void add(void* kernel, const Grid& grid, const void* job) override {
    if (!chain_) chain_.emplace();
    chain_->add(kernel, grid, job);
  }

  void add(const Replay& call) override {
    end_chain();
    steps_.push_back(call);
  }

  Replay finish() {
    end_chain();
    return [steps = steps_](cudaStream_t stream) {
      for (const Replay& step : steps) step(stream);
    };
  }

 private:
  void end_chain() {
    if (chain_) steps_.push_back(chain_->instantiate());
    chain_.reset();
  }

  std::vector<Replay> steps_;
  std::optional<Chain> chain_;
};

}  // namespace

Replay record(const std::function<void()>& work) {
  int driver;
  check(cudaDriverGetVersion(&driver));
  if (driver < 12030) return nullptr;  // it has no edges that let kernels overlap
  const BesideCaptures scope;
  Recording recording;
  work();
  return recording.finish();
}

}  // namespace fused_vit::cuda::hopper
