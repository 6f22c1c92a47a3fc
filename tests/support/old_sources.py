"""For each rule with an edit, a source of our own that a recent stack refuses."""

TORCH = {
    "dispatch-type": """
#define FOR_FLOATS(TYPE, ...) AT_DISPATCH_FLOATING_TYPES(TYPE, "own", __VA_ARGS__)
int width(at::Tensor x) {
  int total = 0;
  AT_DISPATCH_FLOATING_TYPES(
      x.type(), "direct", [&] { total += sizeof(scalar_t); });
  const auto& kind = x.type();
  AT_DISPATCH_FLOATING_TYPES_AND(at::kHalf, kind, "held", [&] { total += sizeof(scalar_t); });
  FOR_FLOATS(x.type(), [&] { total += sizeof(scalar_t); });
  return total;
}""",
    "dispatch-half": """
int half_width(at::Tensor x) {
  return AT_DISPATCH_ALL_TYPES_AND_HALF(x.scalar_type(), "half", [&] { return int(sizeof(scalar_t)); });
}""",
    "at-check": """
void checks(int n) {
  AT_CHECK(n > 0, "n is ", n);
  if (n == 1) AT_WARN("one");
  if (n == 2) AT_INDEX_ERROR("two");
}""",
    "check-compare": "#include <c10/util/Logging.h>\nvoid same(int a) { CHECK_EQ(a, 1); DCHECK_LT(a, 2); }",
    "register-operators": """
#include <ATen/core/op_registration/op_registration.h>
at::Tensor twice(at::Tensor x) { return x + x; }
static auto registry = torch::jit::RegisterOperators("old::twice", &twice);""",
    "context-stream": "cudaStream_t old_stream() { return at::globalContext().getCurrentCUDAStream(); }",
    "vector-maker": """#include <ATen/ATen.h>
#include <vector_functions.h>
inline float3 make_float3(const float& x, const float& y, const float& z) { return {x, y, z}; }
float3 corner() { return make_float3(1.f, 2.f, 3.f); }""",
    "torch-linalg": "#include <torch/types.h>\nat::Tensor inverse(at::Tensor x) { return torch::linalg::inv(x); }",
    "thc-state": "extern THCState *state;\nvoid start() { THCState *mine = at::globalContext().lazyInitCUDA(); }",
    "thc-check": """
#define ARGCHECK THArgCheck
void thc_checks(int n) {
  THArgCheck(n > 0, 1, "n is %d, not %s", n, "positive");
  THArgCheck(n < 9, 1, "n is large");
  ARGCHECK(n != 7, 1, "n is %d", n);
  THAssert(n != 3);
  if (n == 4) THError("four");
  if (n == 5) { THCudaCheck(cudaGetLastError()); THCublasCheck(CUBLAS_STATUS_SUCCESS); }
}""",
    "thc-stream": """
cudaStream_t thc_stream() { return THCState_getCurrentStream(state); }
cublasHandle_t thc_handle() { return THCState_getCurrentBlasHandle(state); }""",
    "thc-memory": "void scratch() { THCudaFree(state, THCudaMalloc(state, 16)); }",
    "thc-ceil-div": "long blocks(long n) { return THCCeilDiv(n, 512L) + THCRoundUp(n, 8L); }",
    "thc-blas": """
void on_gpu(float* a, const double** many, double** out) {
  THCudaBlas_Sgemm(state, 'n', 't', 1, 1, 1, 1.0f, a, 1, a, 1, 0, a, 1);
  THCudaBlas_Sgemv(state, 't', 1, 1, 1.0f, a, 1, a, 1, 0.0f, a, 1);
  THCudaBlas_DgemmBatched(state, 'n', 'n', 1, 1, 1, 1.0, many, 1, many, 1, 0.0, out, 1, 4);
}""",
    "th-blas": """
void on_cpu(float* a, float* b, float* c, float* y) {
  THFloatBlas_gemm('t', 'n', 2, 2, 3, 2.0f, a, 3, b, 3, 1.0f, c, 2);
  THFloatBlas_gemv('t', 3, 2, 1.0f, a, 3, b, 2, 0.0f, y, 1);
}""",
}
"""To be compiled after ATen/ATen.h."""

TORCH_HEADERS = {
    "thc-header": "#include <THC/THC.h>\n#include <TH/TH.h>",
    "thc-atomics": "#include <THC/THC.h>\n#ifdef __CUDACC__\n#include <THC/THCAtomics.cuh>\n#endif",
    "moved-header": "#include <ATen/CUDAGeneratorImpl.h>\n#include <ATen/cuda/CUDAGuard.h>\n#include <ATen/Error.h>",
}

CUDA_12 = {
    "include-cfloat": "#include <cub/thread/thread_operators.cuh>\nfloat far() { return FLT_MAX; }",
    "include-cstdint": "#include <vector>\nstd::uint16_t port_number = 80;",
    "include-thrust": "#include <thrust/version.h>\nthrust::counting_iterator<int> from_zero(0);",
    "nvtx-header": "#include <nvToolsExt.h>\nvoid mark() { nvtxMarkA(nullptr); }",
    "atomic-add-double": """
static __device__ double atomicAdd(double* address, double value) {
  unsigned long long *bits = (unsigned long long*)address, seen = *bits, assumed;
  do {
    assumed = seen;
    seen = atomicCAS(bits, assumed, __double_as_longlong(value + __longlong_as_double(assumed)));
  } while (seen != assumed);
  return __longlong_as_double(seen);
}
__global__ void add(double* sum) { atomicAdd(sum, 1.0); }""",
}

CUDA_13 = {
    "cuda-thread": "void finish() { cudaThreadSynchronize(); cudaThreadExit(); }",
    "cuda-header": "#include <texture_fetch_functions.h>",
    "cub-operator": "#include <cub/version.cuh>\n__device__ int f(int a) { return cub::Sum()(a, ::cub::Max()(a, 1)); }",
    "cub-intrinsic": "#include <cub/version.cuh>\n__device__ int lane() { cub::CTA_SYNC(); return cub::LaneId(); }",
    "cub-iterator": "#include <cub/version.cuh>\ncub::CountingInputIterator<int> counted(0);",
    "thrust-base": "#include <thrust/version.h>\nstruct Half : public thrust::unary_function<int, int> {};",
}

WINDOWS = {
    "windows-long": """
// A stand-in for at::Tensor.
struct Tensor { template <class T> T* data_ptr() { static_assert(__is_same(T, long long), "unknown"); return 0; } };
void fill(long* out);
void labels(Tensor x) { fill(x.data_ptr<long>()); }
namespace std { template <class T> T min(T a, T b) { return a < b ? a : b; } }
long long blocks(long long size) { return std::min(size, 4096L); }""",
    "windows-uint": "uint a = uint(1); ushort b = ushort(2); ulong c;",
    "windows-sizes-equal": """
struct Sizes { bool equals(Sizes other) { return true; } };
struct Sized { Sizes sizes() { return {}; } };
bool alike(Sized a, Sized b) { return a.sizes() == b.sizes(); }""",
    "windows-math": "double turn = 2 * M_PI;",
    "windows-operators": "#if 1 and not 0\nbool either = true or false;\n#endif",
}
