// decoder [OPTION...] [ACTION...] runs the small Llama, and prints the logits' norm and argmax for each pass.
//
// Options: --w8a8, --wrong-scale LAYER, --wrong-linear qkv|o|gate_up|down, --factor F,
//   --layers N, --device D, --cann 80|83|91, --save-weights FILE,
//   --hold COMMAND
// Actions, "prefill decode decode decode" if none is given:
//   prefill, decode   one pass
//   forever           decode passes without end
//   both              a second Llama's prefill pass at the same time as a decode pass
//   odd               an operation with awkward tensors
//   run:COMMAND       a shell command
//   fork, exec, exit, terminate, handled-signal   happens in the middle of the next pass
#include "mishaps.h"

using namespace atb_speed;

static void pass(Llama &llama, bool isPrefill) {
    std::vector<float> logits = llama.forward(isPrefill);
    size_t best = 0;
    double squares = 0;
    for (size_t i = 0; i < logits.size(); i++) {
        squares += logits[i] * logits[i];
        if (logits[i] > logits[best]) best = i;
    }
    printf("%s: norm %.6f, token %zu\n", isPrefill ? "prefill" : "decode", sqrt(squares), best);
}

int main(int, char **arguments) {
    setlinebuf(stdout);
    Options options;
    Names actions;
    const char *weightsFile = nullptr;
    while (*++arguments) {
        std::string word = *arguments;
        if (word == "--w8a8") options.isW8a8 = true;
        else if (word == "--wrong-scale") options.faultyLayer = atoi(*++arguments);
        else if (word == "--wrong-linear") options.faultyLinear = *++arguments;
        else if (word == "--factor") options.fault = atof(*++arguments);
        else if (word == "--layers") options.layers = atoi(*++arguments);
        else if (word == "--device") runtime.device = atoi(*++arguments);
        else if (word == "--cann") runtime.version = atoi(*++arguments);
        else if (word == "--save-weights") weightsFile = *++arguments;
        else if (word == "--hold") hold = *++arguments;
        else actions.push_back(word);
    }
    if (actions.empty()) actions = {"prefill", "decode", "decode", "decode"};

    // ATB asks this when a context is created.
    Probe::IsOverflowCheck();
    Llama llama(options);
    if (weightsFile) llama.weights.save(weightsFile);
    for (const std::string &action : actions) {
        if (action == "prefill" || action == "decode") {
            pass(llama, action == "prefill");
        } else if (action == "forever") {
            for (;;) llama.forward(false);
        } else if (action == "both") {
            std::thread other([&] { Llama(options).forward(true); });
            pass(llama, false);
            other.join();
        } else if (action == "odd") {
            runOddOperation();
        } else if (action.rfind("run:", 0) == 0) {
            if (system(action.c_str() + 4) != 0) return 1;
        } else if (!planMishap(action)) {
            fprintf(stderr, "unknown action %s\n", action.c_str());
            return 2;
        }
    }
    fprintf(stderr, "copies: %ld\n", runtime.copies.load());
}
