# Builds into the current folder: make -f tests/cann/Makefile LIBRARY=/some/libtensortap.so [EXTRA=-O2] [host]
HERE := $(dir $(lastword $(MAKEFILE_LIST)))
VPATH := $(HERE) $(HERE)stand_in $(HERE)../../examples
# Linked statically, so that it comes before whatever is preloaded.
SANITIZER := -fsanitize=address -static-libasan
LINK = $(CXX) -std=c++17 -Wall -Wextra -Werror -pthread -I$(HERE)include -I$(HERE)../../include $(EXTRA) $< -o $@ \
	-L. -Labi0 -Wl,-rpath-link,.:abi0 -Wl,--no-as-needed
SHARED = mkdir -p $(@D) && $(LINK) -shared -fPIC -Wl,-soname,$(@F)
abi0 := -D_GLIBCXX_USE_CXX11_ABI=0
old := -DOLD_CANN

.SECONDARY:
all: host example abi1/libnnopbase.so old/libnnopbase.so

host: host.cpp libframework.so libopapi.so
	$(LINK) $(SANITIZER) -lframework

example: record_atb.cpp libascendcl.so libtensortap.so
	$(LINK) $(SANITIZER) -lascendcl -ltensortap

libtensortap.so:
	ln -s $(LIBRARY) $@

libframework.so: framework.cpp
	$(SHARED) -ldl

libopapi.so: operators.cpp abi0/libnnopbase.so
	$(SHARED) -lnnopbase -lascendcl

%/libnnopbase.so: nnopbase.cpp %/libascend_dump.so
	$(SHARED) $($*) $*/libascend_dump.so

%/libascend_dump.so: dump.cpp libascendcl.so
	$(SHARED) $($*) -lascendcl

libascendcl.so: runtime.cpp
	$(SHARED)
