
// What TH's BLAS calls did, on column-major memory of the CPU.
#ifndef PORTED_TH_BLAS
#define PORTED_TH_BLAS
#include <ATen/ATen.h>
namespace th_blas {
template <class T>
at::Tensor matrix(char t, int64_t rows, int64_t columns, const T* data, int64_t lead) {
  if (t != 'n' && t != 'N') return matrix('n', columns, rows, data, lead).t();
  return at::from_blob(const_cast<T*>(data), {rows, columns}, {1, lead}, c10::CppTypeToScalarType<T>::value);
}
template <class T>
void gemm(char ta, char tb, int64_t m, int64_t n, int64_t k, double alpha, const T* a, int64_t lda, const T* b,
          int64_t ldb, double beta, T* c, int64_t ldc) {
  matrix('n', m, n, c, ldc).addmm_(matrix(ta, m, k, a, lda), matrix(tb, k, n, b, ldb), beta, alpha);
}
template <class T>
void gemv(char t, int64_t m, int64_t n, double alpha, const T* a, int64_t lda, const T* x, int64_t incx, double beta,
          T* y, int64_t incy) {
  const int64_t rows = t == 'n' || t == 'N' ? m : n, columns = m + n - rows;
  matrix('t', rows, 1, y, incy).addmm_(matrix(t, rows, columns, a, lda), matrix('t', columns, 1, x, incx), beta, alpha);
}
}  // namespace th_blas
#endif
