# make -C tests/atb/standin OUT=/some/folder [ABI=0] [EXTRA=-fsanitize=address] [/some/folder/gates]
ABI ?= 1
FLAGS := -std=c++17 -Wall -Wextra -Werror -pthread -D_GLIBCXX_USE_CXX11_ABI=$(ABI) $(EXTRA)
LINK = $(CXX) $(FLAGS) $< -o $@ -L$(OUT) -latb '-Wl,-rpath,$$ORIGIN'

$(OUT)/decoder: main.cpp $(wildcard *.h) $(OUT)/libatb.so
	$(LINK)

$(OUT)/gates $(OUT)/serving $(OUT)/traffic: $(OUT)/%: %.cpp $(OUT)/libatb.so
	$(LINK) -O2

$(OUT)/libatb.so: probe.cpp operation.cpp probe.h operation.h
	mkdir -p $(OUT)
	$(CXX) $(FLAGS) -shared -fPIC -Wl,-z,now probe.cpp operation.cpp -o $@
