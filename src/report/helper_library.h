#pragma once

#include <stddef.h>
#include <stdint.h>

// Any of the texts may be null.
struct SofthcaFrame {
  size_t index;  // of the address
  const char* function;
  const char* directory;  // that `file` is relative to
  const char* file;
  int line;
};

typedef void (*SofthcaEmit)(void* context, const struct SofthcaFrame* frame);

// The addresses are as in the file.
void softhca_symbolize(const char* path, const uint64_t* addresses, size_t count, SofthcaEmit emit, void* context);
uint64_t softhca_hash(const void* bytes, size_t length);
