// Ceres on a problem of "Bundle Adjustment in the Large". Usage: ceres_bundle FILE SOLVER THREADS
// For each iteration it prints the seconds since the problem's set-up began, and the cost.

#include <ceres/ceres.h>
#include <ceres/rotation.h>

#include <chrono>
#include <cstdio>
#include <fstream>
#include <vector>

struct Observation {
    int camera, point;
    double pixel[2];

    template <typename T>
    bool operator()(const T* lens, const T* position, T* miss) const {
        T seen[3];
        ceres::AngleAxisRotatePoint(lens, position, seen);
        const T depth = -(seen[2] + lens[5]);
        const T across = (seen[0] + lens[3]) / depth;
        const T up = (seen[1] + lens[4]) / depth;
        const T radius = across * across + up * up;
        const T zoom = lens[6] * (1.0 + radius * (lens[7] + radius * lens[8]));
        miss[0] = zoom * across - pixel[0];
        miss[1] = zoom * up - pixel[1];
        return true;
    }
};

struct Stopwatch : ceres::IterationCallback {
    std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();

    ceres::CallbackReturnType operator()(const ceres::IterationSummary& iteration) override {
        const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
        std::printf("%.6f %.6f\n", elapsed.count(), iteration.cost);
        return ceres::SOLVER_CONTINUE;
    }
};

int main(int, char** arguments) {
    std::ifstream file(arguments[1]);
    int camera_count, point_count, observation_count;
    file >> camera_count >> point_count >> observation_count;
    std::vector<Observation> observations(observation_count);
    for (auto& seen : observations) file >> seen.camera >> seen.point >> seen.pixel[0] >> seen.pixel[1];
    std::vector<double> cameras(9 * camera_count), points(3 * point_count);
    for (auto& number : cameras) file >> number;
    for (auto& number : points) file >> number;

    Stopwatch stopwatch;
    ceres::Problem problem;
    for (const auto& seen : observations) {
        auto* term = new ceres::AutoDiffCostFunction<Observation, 2, 9, 3>(new Observation(seen));
        problem.AddResidualBlock(term, nullptr, &cameras[9 * seen.camera], &points[3 * seen.point]);
    }
    ceres::Solver::Options options;
    ceres::StringToLinearSolverType(arguments[2], &options.linear_solver_type);
    options.num_threads = std::stoi(arguments[3]);
    options.logging_type = ceres::SILENT;
    options.callbacks.push_back(&stopwatch);
    ceres::Solver::Summary summary;
    ceres::Solve(options, &problem, &summary);
    return summary.IsSolutionUsable() ? 0 : 1;
}
