#pragma once

namespace softhca::preload::view {

// Says, once, if a loaded libibverbs has public verbs that are newer than softhca. They would crash on its objects.
void warn_of_unknown_verbs();

}  // namespace softhca::preload::view
