// How one user's processes on an interface find each other, whatever their fabrics. A mark is the name of an abstract
// Unix socket: it belongs to the network namespace, as the port does, and goes with its process.
#pragma once

#include <string>
#include <vector>

#include "adapter/netdev.h"
#include "os/fd.h"

namespace softhca::fabric::roce {

class Marks {
 public:
  explicit Marks(const adapter::Netdev& netdev);

  // It lasts while the descriptor is open.
  [[nodiscard]] os::Fd leave(std::string_view topic, std::string_view text) const;
  // The text of each.
  [[nodiscard]] std::vector<std::string> find(std::string_view topic) const;

 private:
  std::string prefix_;
};

}  // namespace softhca::fabric::roce
