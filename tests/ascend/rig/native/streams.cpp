// libascendcl: streams, events and ACL graphs.
//
// A kernel runs as it is launched. A captured one keeps the addresses and numbers that it was given
// until it is updated, and a replay stops at each external event until that is recorded.
#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "mock.h"

using namespace mock_cann;

namespace {
struct Graph;
std::atomic<uint32_t> graph_count;

struct Event {
  Graph* captured_in = nullptr;
};

struct Task {
  std::vector<Kernel> kernels;
  std::function<bool()> may_run = [] { return true; };
};

struct Graph {
  int device;
  std::deque<Task> tasks;
  bool is_capturing = true;
  uint32_t id = ++graph_count;
};

struct Stream {
  int device;
  Graph* capture = nullptr;
  Task* group = nullptr;  // being captured, or updated
  std::deque<Task*> replaying;
  uint32_t cores[2] = {20, 40};
};

std::recursive_mutex streams_mutex;
std::deque<Stream> streams;

Stream& of(aclrtStream handle) { return *static_cast<Stream*>(handle); }

std::vector<Stream*> all_streams() {
  std::lock_guard lock(streams_mutex);
  std::vector<Stream*> all;
  for (Stream& stream : streams) all.push_back(&stream);
  return all;
}

void resume(Stream& stream) {
  while (!stream.replaying.empty()) {
    Task* task = stream.replaying.front();
    if (!task->may_run()) return;
    stream.replaying.pop_front();
    try {
      for (Kernel& kernel : task->kernels) kernel();
    } catch (...) {
      stream.replaying.clear();
      throw;
    }
  }
}

aclError synchronize(Stream& stream) {
  if (stream.capture) return fail("a stream cannot be synchronised while it is captured");
  if (!stream.replaying.empty()) return fail("a replay waits for an event that was never recorded");
  return ACL_SUCCESS;
}
}  // namespace

bool mock_cann::is_recording(aclrtStream handle) { return of(handle).capture || of(handle).group; }

void mock_cann::launch(aclrtStream handle, Kernel kernel) {
  Stream& stream = of(handle);
  if (stream.group) {
    stream.group->kernels.push_back(kernel);
  } else if (stream.capture) {
    stream.capture->tasks.push_back({{kernel}});
  } else if (stream.replaying.empty()) {
    kernel();
  } else {
    throw std::runtime_error("a replay waits for an event that was never recorded");
  }
}

extern "C" void mock_launch(aclrtStream handle, void (*kernel)()) { launch(handle, kernel); }

aclError aclrtCreateStream(aclrtStream* handle) {
  std::lock_guard lock(streams_mutex);
  *handle = &streams.emplace_back(Stream{current_device()});
  return ACL_SUCCESS;
}

aclError aclrtCreateStreamWithConfig(aclrtStream* handle, uint32_t, uint32_t) {
  return aclrtCreateStream(handle);
}

aclError aclrtSynchronizeStream(aclrtStream handle) { return synchronize(of(handle)); }

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream handle, int32_t) {
  return synchronize(of(handle));
}

aclError aclrtSynchronizeDevice() {
  for (Stream* stream : all_streams()) {
    if (aclError error = stream->device == current_device() ? synchronize(*stream) : 0) return error;
  }
  return ACL_SUCCESS;
}

aclError aclrtSynchronizeDeviceWithTimeout(int32_t) { return aclrtSynchronizeDevice(); }

aclError aclrtStreamQuery(aclrtStream, aclrtStreamStatus* status) {
  *status = ACL_STREAM_STATUS_COMPLETE;
  return ACL_SUCCESS;
}

aclError aclrtGetStreamResLimit(aclrtStream handle, aclrtDevResLimitType type, uint32_t* value) {
  *value = of(handle).cores[type];
  return ACL_SUCCESS;
}

aclError aclrtSetStreamResLimit(aclrtStream handle, aclrtDevResLimitType type, uint32_t value) {
  of(handle).cores[type] = value;
  return ACL_SUCCESS;
}

aclError aclrtUseStreamResInCurrentThread(aclrtStream) { return ACL_SUCCESS; }

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t) {
  *event = new Event;
  return ACL_SUCCESS;
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flag) {
  return aclrtCreateEventWithFlag(event, flag);
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  static_cast<Event*>(event)->captured_in = of(stream).capture;
  return ACL_SUCCESS;
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
  Graph* graph = static_cast<Event*>(event)->captured_in;
  if (graph && graph->is_capturing) of(stream).capture = graph;  // this stream joins the capture
  return ACL_SUCCESS;
}

// An external event is a number in the device's memory.
extern "C" aclError aclrtValueWrite(void* place, uint64_t value, uint32_t, aclrtStream stream) {
  launch(stream, [=] { *static_cast<uint64_t*>(place) = value; });
  for (Stream* waiting : all_streams()) resume(*waiting);
  return ACL_SUCCESS;
}

extern "C" aclError aclrtValueWait(void* place, uint64_t value, uint32_t, aclrtStream stream) {
  auto has_value = [=] { return *static_cast<uint64_t*>(place) == value; };
  if (Graph* capture = of(stream).capture) capture->tasks.push_back({{}, has_value});
  else if (!has_value()) return fail("a stream waits for an event that was never recorded");
  return ACL_SUCCESS;
}

aclError aclrtQueryEventStatus(aclrtEvent, aclrtEventRecordedStatus* status) {
  *status = ACL_EVENT_RECORDED_STATUS_COMPLETE;
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureBegin(aclrtStream handle, aclmdlRICaptureMode) {
  if (of(handle).capture) return fail("the stream is being captured already");
  of(handle).capture = new Graph{of(handle).device};
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureGetInfo(aclrtStream handle, aclmdlRICaptureStatus* status, aclmdlRI* graph) {
  Graph* capture = handle ? of(handle).capture : nullptr;
  *status = capture ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  if (graph) *graph = capture;
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureEnd(aclrtStream handle, aclmdlRI* captured) {
  Graph* graph = of(handle).capture;
  if (!graph) return fail("the stream is not being captured");
  for (Stream* stream : all_streams()) {
    if (stream->capture == graph) stream->capture = nullptr;
  }
  graph->is_capturing = false;
  *captured = graph;
  return ACL_SUCCESS;
}

extern "C" aclError aclmdlRIGetId(aclmdlRI graph, uint32_t* id) {
  *id = static_cast<Graph*>(graph)->id;
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode*) { return ACL_SUCCESS; }

aclError aclmdlRICaptureTaskGrpBegin(aclrtStream handle) {
  if (!of(handle).capture) return fail("the stream is not being captured");
  of(handle).group = &of(handle).capture->tasks.emplace_back();
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureTaskGrpEnd(aclrtStream handle, aclrtTaskGrp* group) {
  *group = of(handle).group;
  of(handle).group = nullptr;
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureTaskUpdateBegin(aclrtStream handle, aclrtTaskGrp group) {
  of(handle).group = static_cast<Task*>(group);
  of(handle).group->kernels.clear();
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureTaskUpdateEnd(aclrtStream handle) {
  of(handle).group = nullptr;
  return ACL_SUCCESS;
}

aclError aclmdlRIExecuteAsync(aclmdlRI captured, aclrtStream handle) {
  Graph& graph = *static_cast<Graph*>(captured);
  Stream& stream = of(handle);
  if (stream.capture) return fail("a graph cannot be replayed in a capture");
  if (stream.device != graph.device) return fail("the graph was captured on another device");
  for (Task& task : graph.tasks) stream.replaying.push_back(&task);
  resume(stream);
  return ACL_SUCCESS;
}

aclError aclmdlRIDestroy(aclmdlRI captured) {
  static_cast<Graph*>(captured)->tasks.clear();
  return ACL_SUCCESS;
}
