// Chooses what happens next: a random warp runs for a random while. Asynchronous work ends only when no warp can go on
// without it. One seed in four also ends it early at random, so that a test of a barrier sometimes succeeds.
#include "scheduler.h"

#include <algorithm>

#include "interpreter.h"

namespace simulator {
namespace {

constexpr int kLongestTurnLog2 = 14;
// Without progress, this many of either are a deadlock.
constexpr int kMostStalls = 10000;
constexpr u64 kMostInstructions = 200'000'000;

class Scheduler {
public:
    explicit Scheduler(Grid& grid)
        : grid_(grid),
          state_(grid.launch.seed),
          total_clusters_(volume(grid.launch.grid) / volume(grid.launch.cluster)),
          clusters_(std::min(grid.launch.resident_clusters, total_clusters_)) {}

    void run() {
        for (u32 slot = 0; slot < clusters_.size(); ++slot) {
            start_cluster(slot);
        }
        const bool is_eager = grid_.launch.seed % 4 == 3;
        u64 progress = 0;
        while (finished_clusters_ < total_clusters_) {
            if (grid_.runnable.empty()) {
                end_stall();
            } else {
                take_turn();
            }
            if (Cluster* cluster = is_eager ? clusters_[below(clusters_.size())].get() : nullptr) {
                finish_one(*cluster, false);
            }
            if (progress != grid_.progress) {
                progress = grid_.progress;
                stalls_ = 0;
                instructions_ = 0;
            } else if (stalls_ > kMostStalls || instructions_ > kMostInstructions) {
                report_deadlock();
            }
        }
        for (const BulkStore& store : grid_.late_stores) {
            store.write(Access::kUnfinished);
        }
    }

private:
    // SplitMix64, which gives the same order with every standard library.
    u64 below(u64 limit) {
        u64 value = state_ += 0x9e3779b97f4a7c15;
        value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
        value = (value ^ value >> 27) * 0x94d049bb133111eb;
        return (value ^ value >> 31) % limit;
    }

    void start_cluster(u32 slot) {
        clusters_[slot].reset();
        if (started_clusters_ < total_clusters_) {
            clusters_[slot] = std::make_unique<Cluster>(grid_, started_clusters_++, slot);
            for (Cta& cta : clusters_[slot]->ctas) {
                cta.wake();
            }
        }
    }

    void take_turn() {
        std::swap(grid_.runnable[below(grid_.runnable.size())], grid_.runnable.back());
        Warp& warp = *grid_.runnable.back();
        grid_.runnable.pop_back();
        if (grid_.kernel.timer) {
            warp.registers[*grid_.kernel.timer].fill(++turns_);
        }
        const int length = 1 << below(kLongestTurnLog2 + 1);
        blame(warp, warp.pc, [&] { warp.is_runnable = interpret(warp, length); });
        if (warp.is_runnable) {
            instructions_ += length;
            grid_.runnable.push_back(&warp);
        } else if (warp.alive == 0) {
            retire(warp);
        }
    }

    void retire(Warp& warp) {
        Cta& cta = warp.cta;
        if (--cta.running_warps > 0) {
            for (Barrier& barrier : cta.barriers) {
                cta.try_to_complete(barrier);
            }
            return;
        }
        for (Warp& member : cta.warps) {
            hand_over_stores(member);
        }
        if (cta.tensor_memory && !cta.tensor_memory->allocations.empty()) {
            blame(warp, warp.pc, [] { fault("missing dealloc: the CTA exits with tensor memory allocated"); });
        }
        Cluster& cluster = cta.cluster;
        if (std::ranges::all_of(cluster.ctas, [](const Cta& member) { return member.running_warps == 0; })) {
            finish_one(cluster, false);  // which reports it, if anything is still on its way
            ++finished_clusters_;
            start_cluster(cluster.slot);
        }
    }

    void hand_over_stores(Warp& warp) {
        for (CopyGroups<BulkStore>& groups : warp.bulk_stores) {
            for (BulkStore& store : groups.copies) {
                if (store.read) {
                    blame(warp, store.pc, [] { fault("missing wait: the CTA exits before this has read its source"); });
                }
                grid_.late_stores.push_back(std::move(store));
            }
        }
    }

    void end_stall() {
        bool has_finished = false;
        for (const bool only_awaited : {true, false}) {
            for (const auto& cluster : clusters_) {
                if (cluster && (only_awaited || !has_finished)) {
                    has_finished |= finish_one(*cluster, only_awaited);
                }
            }
        }
        each_warp([](Warp& warp) {
            if (warp.is_polling) {
                warp.is_polling = false;
                warp.cta.wake();
            }
        });
        if (!has_finished && grid_.runnable.empty()) {
            report_deadlock();
        }
        ++stalls_;
    }

    bool finish_one(Cluster& cluster, bool only_awaited) {
        std::vector<Signal>& signals = cluster.signals;
        const std::size_t start = signals.empty() ? 0 : below(signals.size());
        for (std::size_t i = 0; i < signals.size(); ++i) {
            auto chosen = signals.begin() + static_cast<i64>((start + i) % signals.size());
            const auto barrier = chosen->cta->mbarriers.find(chosen->barrier);
            if (only_awaited && (barrier == chosen->cta->mbarriers.end() || !barrier->second.is_awaited)) {
                continue;
            }
            if (chosen->is_in_order) {
                chosen = std::ranges::find_if(
                    signals, [&](const Signal& other) { return other.is_in_order && other.warp == chosen->warp; });
            }
            const Signal signal = std::move(*chosen);
            signals.erase(chosen);
            blame(*signal.warp, signal.pc, signal.finish);
            return true;
        }
        return false;
    }

    void each_warp(const std::function<void(Warp&)>& visit) {
        for (const auto& cluster : clusters_) {
            for (std::size_t rank = 0; cluster && rank < cluster->ctas.size(); ++rank) {
                std::ranges::for_each(cluster->ctas[rank].warps, std::cref(visit));
            }
        }
    }

    [[nodiscard]] std::string name_of(u32 agent) const {
        const u32 warps = (volume(grid_.launch.block) + kLanes - 1) / kLanes;
        return join("CTA ", agent / 2 / warps, " warp ", agent / 2 % warps);
    }

    // `pc` is read only after a failure.
    template <typename Work>
    void blame(const Warp& warp, const int& pc, const Work& work) const {
        const auto culprit = [&] { return join("\n    ", name_of(warp.agent), ": ", grid_.kernel.describe(pc)); };
        try {
            work();
        } catch (const Fault& found) {
            fault(found.text, culprit());
        } catch (const Race& race) {
            constexpr std::array kMemories = {"shared", "global", "tensor"};
            const bool is_asynchronous = race.earlier.time == Access::kUnfinished || race.earlier.agent % 2 == 1;
            const char* kind = is_asynchronous ? "missing wait" : "race";
            fault(race.lacks_only_proxy_fence ? "missing fence.proxy.async" : kind, ": byte ", race.offset, " of ",
                  kMemories.at(static_cast<int>(race.memory)), " memory is used by", culprit(),
                  "\n  with nothing to order that after the ", race.earlier.writes ? "write" : "read", " by\n    ",
                  name_of(race.earlier.agent), ": ", grid_.kernel.describe(race.earlier.pc));
        }
    }

    [[noreturn]] void report_deadlock() {
        constexpr std::size_t kMostNamed = 6;
        std::map<int, std::vector<u32>> waiting;
        std::vector<std::string> barriers;
        each_warp([&](const Warp& warp) {
            for (const Path& path : warp.paths) {
                waiting[path.pc].push_back(warp.agent);
            }
            for (const auto& [address, barrier] : warp.cta.mbarriers) {
                if (barrier.is_awaited && warp.index == 0 && barriers.size() < 2 * kMostNamed) {
                    barriers.push_back(join("\n  the mbarrier at ", address, " of CTA ", warp.cta.number,
                                            " is in phase ", barrier.phase, ", and lacks ", barrier.pending, " of ",
                                            barrier.expected, " arrivals and ", barrier.pending_bytes, " bytes"));
                }
            }
        });
        std::string text = "deadlock: no warp can go on";
        if (started_clusters_ < total_clusters_) {
            text += join(", and ", (total_clusters_ - started_clusters_) * volume(grid_.launch.cluster),
                         " CTAs cannot start until others exit");
        }
        for (const auto& [pc, agents] : waiting) {
            for (std::size_t i = 0; i < std::min(agents.size(), kMostNamed); ++i) {
                text += (i == 0 ? "\n    " : ", ") + name_of(agents[i]);
            }
            text += agents.size() > kMostNamed ? join(" and ", agents.size() - kMostNamed, " more: ") : ": ";
            text += grid_.kernel.describe(pc);
        }
        for (const std::string& line : barriers) {
            text += line;
        }
        fault(text);
    }

    Grid& grid_;
    u64 state_;
    u32 total_clusters_;
    std::vector<std::unique_ptr<Cluster>> clusters_;  // those that are resident
    u32 started_clusters_ = 0;
    u32 finished_clusters_ = 0;
    u64 turns_ = 0;
    int stalls_ = 0;
    u64 instructions_ = 0;
};

}  // namespace

void run(Kernel& kernel, Launch launch, GlobalMemory& memory) {
    for (const std::vector<u8>& variable : kernel.variables) {
        memory.add(variable.data(), variable.size());
    }
    memory.start_next_grid();
    Grid grid{kernel, std::move(launch), memory};
    const auto remove_variables = [&](Kernel* owner) {
        for (const std::vector<u8>& variable : owner->variables) {
            memory.remove(variable.data());
        }
    };
    const std::unique_ptr<Kernel, decltype(remove_variables)> at_exit(&kernel, remove_variables);
    Scheduler(grid).run();
}

}  // namespace simulator
