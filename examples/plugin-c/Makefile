# The folder that holds kvrack.h. Nothing else of kvrack is needed, and nothing of it is linked.
KVRACK_INCLUDE ?= ../../core/abi/include
CFLAGS ?= -O2 -Wall -Wextra -pedantic

libexample.so: example.c $(KVRACK_INCLUDE)/kvrack.h
	$(CC) -std=c11 -shared -fPIC -fvisibility=hidden -pthread -I$(KVRACK_INCLUDE) $(CFLAGS) -o $@ $<

.PHONY: clean
clean:
	$(RM) libexample.so
