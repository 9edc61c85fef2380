add_library(softhca_fabric_directory STATIC local/directory.cpp)
target_link_libraries(softhca_fabric_directory PUBLIC softhca_os PRIVATE fmt::fmt-header-only)
