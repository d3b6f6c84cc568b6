// A scale is { at, ticks }: `at` takes a value to a share from 0 to 1, and `ticks` are round values.

// Values get a log scale if the largest would press a quarter of them into a twentieth of the plot.
const LOG_RATIO = 20;

const least = (values) => values.reduce((a, b) => Math.min(a, b));
const greatest = (values) => values.reduce((a, b) => Math.max(a, b));
const tenTo = (power) => Number(`1e${power}`);

/** Returns at most `most` + 1 multiples of a round interval, from `low` to `high`. */
function roundTicks(low, high, most, shortest = 0) {
  const rough = Math.max(high / most - low / most, shortest);
  const unit = tenTo(Math.floor(Math.log10(rough)));
  const interval = unit * [1, 2, 5, 10].find((multiple) => multiple * unit >= rough);
  const first = Math.ceil(low / interval);
  const ticks = Array.from({ length: most + 1 }, (_, index) => (first + index) * interval);
  return ticks.map((tick) => Number(tick.toPrecision(12))).filter((tick) => tick <= high);
}

/** Returns at most `most` powers of ten whose exponents are from `low` to `high`. */
function powerTicks(low, high, most) {
  const first = Math.ceil(low);
  const stride = Math.max(1, Math.ceil((Math.floor(high) - first + 1) / most));
  const ticks = [];
  for (let power = first; power <= high; power += stride) ticks.push(tenTo(power));
  return ticks;
}

function linearScale(values, most) {
  const low = least(values);
  const high = greatest(values);
  if (low === high) return { at: () => 0.5, ticks: [low] };
  // An interval of a fifth of the range, rounded up, always fits in twice.
  const choices = [most, most + 1, most + 2, 5].map((number) => roundTicks(low, high, number));
  let ticks = choices.find((choice) => choice.length > 1) ?? [low, high];
  if (ticks.length > most) ticks = ticks.filter((_, index) => index % 2 === 0);
  // Halves, since the difference of two huge values may overflow.
  const at = (value) => (value / 2 - low / 2) / (high / 2 - low / 2);
  return { at, ticks };
}

/** Returns a log scale. A zero has no logarithm, so it gets a level of its own at the bottom. */
function logScale(values, most) {
  const logs = values.filter((value) => value > 0).map(Math.log10);
  const low = Math.floor(least(logs));
  const high = greatest(logs);
  const hasZero = values.includes(0);
  const start = hasZero ? 0.25 : 0;
  const at = (value) => (value ? start + ((1 - start) * (Math.log10(value) - low)) / (high - low) : 0);
  const ticks = hasZero ? [0, ...powerTicks(low, high, most - 1)] : powerTicks(low, high, most);
  return { at, ticks, isLog: true };
}

/** Returns the scale that shows finite `values` best. */
function scaleFor(values, most) {
  const positive = values.filter((value) => value > 0).sort((a, b) => a - b);
  const quartile = positive[Math.floor(positive.length / 4)];
  const isWide = least(values) >= 0 && positive.at(-1) > LOG_RATIO * quartile;
  return isWide ? logScale(values, most) : linearScale(values, most);
}

/** Returns a scale that is linear within `unit` of zero, and logarithmic on either side of that. */
function signedLogScale(low, high, unit, most) {
  const decades = (size) => Math.log10(size) - Math.log10(unit);
  // The linear part is wide enough for the label of zero to stand clear of its neighbours.
  const linear = Math.max(1, decades(Math.max(-low, high)) / 4);
  function reach(value) {
    const size = Math.abs(value);
    return Math.sign(value) * (size <= unit ? (linear * size) / unit : linear + decades(size));
  }
  const at = (value) => (reach(value) - reach(low)) / (reach(high) - reach(low));
  const ticksUpTo = (size, number) => powerTicks(Math.log10(unit), Math.log10(size), number);
  if (low >= -unit) return { at, ticks: [0, ...ticksUpTo(high, most)] };
  const negative = ticksUpTo(-low, most / 2).map((tick) => -tick);
  return { at, ticks: [...negative, 0, ...ticksUpTo(high, most / 2)] };
}
