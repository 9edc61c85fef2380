#pragma once

#include <sys/prctl.h>

#include <string_view>

namespace softhca::fabric {

// Yama lets only a process's ancestors copy to it. Without Yama this fails, and is not needed.
inline void let_peers_copy(std::string_view /*fabric*/) { prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0); }

}  // namespace softhca::fabric
