#pragma once

namespace softhca::cli {

// The command was understood, and its answer is no.
constexpr int kExitNo = 1;
// A wrong argument or setting, or anything else that stops softhca itself.
constexpr int kExitRefused = 2;
// The program succeeded, and the checker disagrees. ThreadSanitizer uses the same.
constexpr int kExitFindings = 66;
// The next two are a shell's.
constexpr int kExitCannotExecute = 126;
constexpr int kExitNotFound = 127;

}  // namespace softhca::cli
