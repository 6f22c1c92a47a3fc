
// What TH's checks did: raise an error whose message is formatted as by printf.
#ifndef TH_FORMAT_CHECK
#include <c10/util/Exception.h>
#include <cstdio>
#define TH_FORMAT_CHECK(condition, ...)                           \
  do {                                                            \
    if (!(condition)) {                                           \
      char th_message[2048];                                      \
      std::snprintf(th_message, sizeof(th_message), __VA_ARGS__); \
      TORCH_CHECK(false, th_message);                             \
    }                                                             \
  } while (0)
#endif
