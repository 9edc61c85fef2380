add_library(softhca_trace STATIC timeline.cpp tracer.cpp)
target_link_libraries(softhca_trace PUBLIC softhca_device softhca_report)
