#include "preload/view/live.h"

#include <fmt/core.h>

#include "fabric/local/port_facts.h"
#include "preload/runtime.h"

namespace softhca::preload::view {

std::string live_text(const LiveFile& file) {
  // InfiniBand counts data in words of four bytes, and Linux passes that on.
  constexpr uint64_t kWord = 4;
  const fabric::PortFacts facts =
      fabric::read_port(fabric::Directory(fabric_name()), file.node_guid, file.port).value_or(fabric::PortFacts{});
  switch (file.value) {
    case Live::kLid: return fmt::format("{:#x}\n", facts.lid);
    case Live::kWordsSent: return fmt::format("{}\n", facts.bytes_sent / kWord);
    case Live::kWordsReceived: return fmt::format("{}\n", facts.bytes_received / kWord);
    case Live::kPacketsSent: return fmt::format("{}\n", facts.packets_sent);
    case Live::kPacketsReceived: return fmt::format("{}\n", facts.packets_received);
    case Live::kState: return facts.is_down ? "1: DOWN\n" : "4: ACTIVE\n";
    case Live::kPhysicalState: return facts.is_down ? "2: Polling\n" : "5: LinkUp\n";
  }
  os::fail(EINVAL);
}

}  // namespace softhca::preload::view
