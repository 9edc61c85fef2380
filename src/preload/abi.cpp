#include "preload/abi.h"

namespace softhca::preload {

int current_error() noexcept {
  try {
    throw;
  } catch (const std::system_error& error) {
    return error.code().value();
  } catch (const os::SetupError& error) {
    os::warn(error.what());
    return error.code();
  } catch (const adapter::InputError& error) {
    os::warn(error.what());
    return EINVAL;
  } catch (const std::bad_alloc&) {
    return ENOMEM;
  } catch (const std::exception&) {
    return EIO;
  }
}

void refuse_inherited() {
  static std::atomic<bool> said;
  if (said.exchange(true)) os::fail(EIO);
  throw os::SetupError(EIO, "a forked child cannot use its parent's verbs objects; open the device after the fork");
}

bool read_token(int fd, uint32_t& token) { return read(fd, &token, sizeof token) == sizeof token; }

}  // namespace softhca::preload
