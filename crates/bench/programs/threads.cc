// Threads that sort, fill maps and match patterns, for a number of seconds. Prints the rounds done.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <regex>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

static std::atomic<size_t> sink, rounds;

static void sort_numbers(std::mt19937 &random) {
    std::vector<unsigned> numbers(20000);
    std::generate(numbers.begin(), numbers.end(), std::ref(random));
    std::sort(numbers.begin(), numbers.end());
    sink += numbers[numbers.size() / 2];
}

template <class Map> static void count_words(std::mt19937 &random) {
    Map counts;
    for (int i = 0; i < 5000; i++)
        counts["word number " + std::to_string(random() % 2000)]++;
    sink += counts.size();
}

static void match_lines(std::mt19937 &random) {
    static const std::regex pattern("([a-z]+)=([0-9]+)");
    for (int i = 0; i < 300; i++)
        sink += std::regex_search("set key=" + std::to_string(random()), pattern);
}

int main(int argc, char **argv) {
    using clock = std::chrono::steady_clock;
    auto end = clock::now() + std::chrono::duration<double>(argc > 1 ? atof(argv[1]) : 1);
    std::vector<std::thread> threads;
    for (unsigned seed = 0; seed < 4; seed++)
        threads.emplace_back([=] {
            std::mt19937 random(seed);
            while (clock::now() < end) {
                sort_numbers(random);
                count_words<std::map<std::string, int>>(random);
                count_words<std::unordered_map<std::string, int>>(random);
                match_lines(random);
                rounds++;
            }
        });
    for (auto &thread : threads)
        thread.join();
    printf("%zu\n", rounds.load());
}
