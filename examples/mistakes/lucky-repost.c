// A receive buffer is the device's again as soon as it is posted, and the next message may land
// before the program has read the last. This one is lucky in a plain run, and fails under --chaos.
#include "pair.h"

enum { kMessages = 4 };

void server(void) {
  connect_qp();
  const char* message = buffer + mr->length - 1;
  int intact = 0;
  receive(1);
  for (int number = 1; number <= kMessages; ++number) {
    completion();
    if (!fixed) receive(1);
    intact += *message == number;
    if (fixed) receive(1);
  }
  meet();
  EXPECT(intact == kMessages);
}

void client(void) {
  connect_qp();
  for (int number = 1; number <= kMessages; ++number) {
    buffer[number] = (char)number;
    struct ibv_send_wr* wr = request(IBV_WR_SEND, 1);
    wr->sg_list->addr += (uint64_t)number;
    post(wr);
  }
  for (int number = 1; number <= kMessages; ++number) completion();
  meet();
}
