#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

void launch_rms_norm(const float* x, const float* weight, float* out, int64_t rows, int64_t width, float eps,
                     cudaStream_t stream);

static at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps) {
  TORCH_CHECK(x.is_cuda() && weight.device() == x.device(), "x and weight must be on one GPU");
  TORCH_CHECK(x.dim() > 0 && weight.numel() == x.size(-1), "weight must match the last dimension of x");
  const c10::cuda::CUDAGuard guard(x.device());
  at::Tensor out = at::empty_like(x);
  if (x.numel() == 0) return out;
  launch_rms_norm(x.data_ptr<float>(), weight.data_ptr<float>(), out.data_ptr<float>(),
                  x.numel() / x.size(-1), x.size(-1), eps, at::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("rms_norm", &rms_norm); }
