// libFuzzer: the connection manager's datagrams. What is parsed must survive being written, and translated.
#include "cm/translation.h"

extern "C" int LLVMFuzzerTestOneInput(const std::byte* bytes, size_t size) {  // NOLINT(readability-identifier-naming)
  namespace roce = softhca::fabric::roce;
  const std::optional<roce::Mad> mad = roce::parse_mad({bytes, size});
  if (!mad) return 0;
  if (roce::parse_mad(roce::write_mad(*mad)) != mad) std::abort();
  roce::Mad again{.kind = mad->kind};
  softhca::cm::describe_for_wire(softhca::cm::message_from_wire(*mad, *mad, {mad->destination, mad->source}, 1), again);
  if (again.private_data != mad->private_data) std::abort();
  return 0;
}
