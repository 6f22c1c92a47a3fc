
// What THC's BLAS calls did: cuBLAS on torch's current stream, with THC's leading dimensions for single columns.
#ifndef PORTED_THC_BLAS
#define PORTED_THC_BLAS
#include <ATen/cuda/CUDAContext.h>
#ifdef _MSC_VER
#pragma comment(lib, "cublas.lib")
#endif
namespace thc_blas {
inline cublasOperation_t op(char t) { return t == 'n' || t == 'N' ? CUBLAS_OP_N : CUBLAS_OP_T; }
inline int narrow(int64_t n) {
  TORCH_CHECK(n == static_cast<int>(n), "a size is too large for cuBLAS");
  return static_cast<int>(n);
}
inline int lead(char t, int64_t rows, int64_t columns, int64_t given) {
  if (op(t) != CUBLAS_OP_N) return lead('n', columns, rows, given);
  return narrow(columns > 1 ? given : rows > 1 ? rows : 1);
}
template <class Call, class T>
void gemv(Call call, char t, int64_t m, int64_t n, double alpha, const T* a, int64_t lda, const T* x, int64_t incx,
          double beta, T* y, int64_t incy) {
  const T scale = static_cast<T>(alpha), keep = static_cast<T>(beta);
  TORCH_CUDABLAS_CHECK(call(at::cuda::getCurrentCUDABlasHandle(), op(t), narrow(m), narrow(n), &scale, a,
                            lead('n', m, n, lda), x, narrow(incx), &keep, y, narrow(incy)));
}
// `batch` is the count of a batched call, whose a, b and c are arrays of pointers.
template <class T, class Call, class A, class B, class C, class... Batch>
void gemm(Call call, char ta, char tb, int64_t m, int64_t n, int64_t k, double alpha, A a, int64_t lda, B b,
          int64_t ldb, double beta, C c, int64_t ldc, Batch... batch) {
  const T scale = static_cast<T>(alpha), keep = static_cast<T>(beta);
  TORCH_CUDABLAS_CHECK(call(at::cuda::getCurrentCUDABlasHandle(), op(ta), op(tb), narrow(m), narrow(n), narrow(k),
                            &scale, a, lead(ta, m, k, lda), b, lead(tb, k, n, ldb), &keep, c, lead('n', m, n, ldc),
                            narrow(batch)...));
}
}  // namespace thc_blas
#endif
