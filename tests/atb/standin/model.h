// The stand-in for MindIE's model class: a row of operations that are set up on one thread and executed on another.
#pragma once

#include <semaphore.h>

#include <map>
#include <thread>

#include "operation.h"
#include "probe.h"

namespace atb_speed {
using atb::Names;
using atb::Tensor;

class Model {
public:
    explicit Model(std::string name) : name(name) {}

    // Gives a tensor the next name of its kind: "weight", "in", "out" or "internal". Binding it again changes nothing.
    Tensor *bind(const std::string &kind, Tensor *tensor) {
        std::string &known = tensorNames[tensor];
        if (known.empty()) {
            std::string word = kind == "in" || kind == "out" ? kind + "put" : kind;
            known = name + "_" + word + "_" + std::to_string(kinds[kind].size());
            kinds[kind].push_back(tensor);
        }
        return tensor;
    }

    void add(const atb::Operation &operation, const atb::Pack &pack) {
        operations.push_back(operation);
        packs.push_back(pack);
    }

    void forward() {
        sem_t ready;
        sem_init(&ready, 0, 0);
        std::thread executor([&] {
            for (atb::Operation &operation : operations) {
                while (sem_wait(&ready) != 0) continue;
                operation.execute();
            }
        });
        for (size_t index = 0; index < operations.size(); index++) {
            operations[index].setup(packs[index]);
            sem_post(&ready);
        }
        if (SpeedProbe::IsReportModelTopoInfo(name)) SpeedProbe::ReportModelTopoInfo(name, topology());
        executor.join();
        sem_destroy(&ready);
    }

private:
    std::string listed(const std::string &kind, const std::vector<Tensor *> &tensors) {
        std::string json;
        for (Tensor *tensor : tensors) json += (json.empty() ? "\"" : ",\"") + tensorNames.at(tensor) + "\"";
        return ",\"" + kind + "Tensors\":[" + json + "]";
    }

    std::string topology() {
        std::string json = "{\"modelName\":\"" + name + "\"";
        for (const auto &[kind, tensors] : kinds) json += listed(kind, tensors);
        json += ",\"nodes\":[";
        for (size_t index = 0; index < operations.size(); index++) {
            json += (index ? ",{\"opName\":\"" : "{\"opName\":\"") + operations[index].name + "\"";
            json += listed("in", packs[index].in) + listed("out", packs[index].out) + "}";
        }
        return json + "]}";
    }

    std::string name;
    std::map<Tensor *, std::string> tensorNames;
    std::map<std::string, std::vector<Tensor *>> kinds;
    std::vector<atb::Operation> operations;
    std::vector<atb::Pack> packs;
};
}  // namespace atb_speed
