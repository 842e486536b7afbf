// Standard error, without ever waiting for its reader.
#pragma once

#include <stddef.h>

// Queues a line. While the queue is full, lines are dropped and counted. What is queued is written at exit.
void mp_log(const char *line, size_t size);
