#include "cuda/dispatch.h"

namespace fused_vit::cuda {

namespace {

[[noreturn]] void refuse_absent() {
  refuse("The tensors are on a GPU, but paddle_fused_vit was built without CUDA, because ",
         absence(), ". ", kRebuildAdvice);
}

}  // namespace

int version() { return 0; }
const char* absence() { return FUSED_VIT_NO_CUDA_REASON; }

std::vector<Choice> rank_kernels(Precision, fv_dtype, int) { refuse_absent(); }
std::unique_ptr<Model> make_model(const ModelSource&, fv_dtype, int, const TrustedResult&) {
  refuse_absent();
}
std::vector<char> download(const fv_tensor&, fv_place) { refuse_absent(); }
bool is_capturing(fv_place) { refuse_absent(); }
void checksum(const std::vector<Bytes>&, uint64_t*, fv_place) { refuse_absent(); }
void spoil_if_changed(const uint64_t*, int, uint64_t, float*, int64_t, fv_place) {
  refuse_absent();
}

}  // namespace fused_vit::cuda
