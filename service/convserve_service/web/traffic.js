// Live rate and latency, from the differences between readings of /metrics.

const WINDOW = 10, HISTORY = 60; // in readings, one a second
const readings = [];

async function readMetrics() {
  const text = await (await request("metrics", { seconds: QUICK_S })).text();
  const reading = { time: performance.now() / 1000, count: 0, seconds: 0, failed: 0, waiting: 0, buckets: new Map() };
  for (const [, name, labels = "", number] of text.matchAll(/^convserve_(\w+)(\{.*\})? (\S+)$/gm)) {
    const value = Number(number);
    if (name === "queue_depth") reading.waiting += value;
    if (!labels.includes('kind="prediction"')) continue;
    if (name === "request_duration_seconds_count") reading.count += value;
    if (name === "request_duration_seconds_sum") reading.seconds += value;
    if (name === "requests_total" && !labels.includes('status="200"')) reading.failed += value;
    if (name === "request_duration_seconds_bucket") {
      const bound = labels.match(/le="([^"]+)"/)[1];
      reading.buckets.set(bound, (reading.buckets.get(bound) ?? 0) + value);
    }
  }
  return reading;
}

function between(old, now) {
  const count = now.count - old.count;
  const under = share => [...now.buckets].find(([bound, total]) => total - old.buckets.get(bound) >= share * count)[0];
  const spelled = bound => (bound === "+Inf" ? "over 10 s" : `under ${(1000 * bound).toLocaleString("en")} ms`);
  return {
    rate: count / (now.time - old.time),
    latency: count ? (1000 * (now.seconds - old.seconds)) / count : 0,
    percentile: share => (count ? spelled(under(share)) : "–"),
    failed: now.failed - old.failed,
  };
}

function showTraffic() {
  const steps = readings.slice(1).map((reading, index) => between(readings[index], reading));
  const recent = between(readings.at(-1 - WINDOW) ?? readings[0], readings.at(-1));
  for (const name of ["rate", "latency"]) {
    const most = Math.max(...steps.map(step => step[name]), 1e-9);
    const points = steps.map((step, index) => `${HISTORY - steps.length + index},${20 - (17 * step[name]) / most}`);
    const [area, line] = $(`${name}-chart`).children;
    area.setAttribute("points", `${HISTORY - steps.length},20 ${points.join(" ")} ${HISTORY - 1},20`);
    line.setAttribute("points", points.join(" "));
    $(name).textContent = name === "latency" && !recent.rate ? "–" : exact(Number(recent[name].toPrecision(3)));
  }
  showFacts($("traffic-facts"), {
    Median: recent.percentile(0.5),
    p99: recent.percentile(0.99),
    Failed: `${recent.failed}`,
    Waiting: `${readings.at(-1).waiting}`,
  });
}

async function watchTraffic() {
  try {
    if (document.hidden || !$("unlock").hidden) readings.length = 0; // a gap would stretch the window
    else {
      const reading = await readMetrics();
      if (reading.count < readings.at(-1)?.count) readings.length = 0; // the server has restarted
      if (readings.push(reading) > HISTORY + 1) readings.shift();
      if (readings.length > 1) showTraffic();
    }
  } catch (error) {
    readings.length = 0;
    $("rate").textContent = $("latency").textContent = "–";
    $("traffic-facts").replaceChildren();
    for (const shape of $("traffic").querySelectorAll("svg *")) shape.removeAttribute("points");
    if (error.status === 0) say("status", SILENT); // the next list of models takes it away
  }
  setTimeout(watchTraffic, 1000);
}
