#include "cuda/backend.h"

namespace fused_vit::cuda {
namespace {

[[noreturn]] void refuse_gpu() {
  refuse("The tensors are on a GPU, but paddle_fused_vit was built without CUDA, because ",
         absence(), ". Rebuild it from its source folder: " FV_REBUILD_COMMAND);
}

}  // namespace

int version() { return 0; }
const char* absence() { return FUSED_VIT_NO_CUDA_REASON; }

std::vector<Choice> rank_kernels(Precision, fv_dtype, int) { refuse_gpu(); }
std::unique_ptr<Backend> make_backend(Precision, fv_dtype, int, const std::string&) {
  refuse_gpu();
}
std::vector<char> download(const fv_tensor&, fv_place) { refuse_gpu(); }
std::unique_ptr<Watch> make_watch(const std::vector<const uint32_t*>&, fv_place) { refuse_gpu(); }

}  // namespace fused_vit::cuda
