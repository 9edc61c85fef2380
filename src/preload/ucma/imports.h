#pragma once

namespace softhca::preload::ucma {

// Points each loaded librdmacm's own imports of open, fstat, write, close and pthread_cond_wait at descriptors.h. The
// rest of the process keeps libc's. librdmacm lists the devices before it first opens its character device, so that is
// when this is called.
void redirect_imports();

}  // namespace softhca::preload::ucma
