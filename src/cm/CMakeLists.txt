add_library(softhca_cm STATIC
  addressing.cpp attributes.cpp connection.cpp event_channel.cpp exchanges.cpp interfaces.cpp lines.cpp manager.cpp multicast.cpp
  ports.cpp translation.cpp)
target_link_libraries(softhca_cm PUBLIC softhca_roce)
