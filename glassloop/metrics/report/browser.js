"use strict";
// The trajectory browser: chooses, filters, searches and sorts the groups whose cards are shown.

const PAGE = 8;
// Samples are shown in ascending order of these. One that has no value comes last.
const SORTS = {
  "lowest reward": (sample) => sample.reward,
  "highest reward": (sample) => sample.reward === null ? null : -sample.reward,
  "highest advantage": (sample) => sample.advantage === null ? null : -sample.advantage,
  longest: (sample) => -ownLength(sample),
  shortest: ownLength,
};
const EVERY = new Map([["training", "every training step"], ["validations", "every validation"]]);
const withFolders = report.runs.filter((run) => run.steps);
const chosenRun = () => withFolders.find((run) => String(run.number) === chosen("run")) ?? withFolders[0];
const stepKey = (step) => `${step.held_out ? "validation-" : ""}${step.step}`;

// The steps to show, their entry in the list, and a remark if that is not the entry that was chosen.
function chosenSteps() {
  const { steps } = chosenRun(), wanted = chosen("step"), heldOut = wanted.startsWith("validation");
  const alike = steps.filter((step) => step.held_out === heldOut), pool = alike.length ? alike : steps;
  if (EVERY.has(wanted) && alike.length) return { steps: alike, key: wanted };
  const number = Number(wanted.match(/\d+$/)?.[0] ?? pool.at(-1)?.step);
  const [nearest] = pool.toSorted((a, b) => Math.abs(a.step - number) - Math.abs(b.step - number));
  if (!nearest) return { steps: [], key: "" };
  const lacking = EVERY.get(wanted)?.replace("every ", "") ?? `${heldOut ? "validation at " : ""}step ${number}`;
  const remark = wanted && stepKey(nearest) !== wanted && `The page has no ${lacking} of this run, so this is the nearest.`;
  return { steps: [nearest], key: stepKey(nearest), remark };
}

function matchingGroups(steps) {
  const fits = (key, value) => ["", String(value)].includes(chosen(key)), text = chosen("text").toLowerCase();
  const holds = (...texts) => texts.some((each) => each?.toLowerCase().includes(text));
  const isExample = (group) => chosen("example").replace(/ \d+$/, "") === group.group_id;
  const sort = new Map(Object.entries(SORTS)).get(chosen("sort")) ?? (() => 0);
  const order = (a, b) => (sort(a) ?? Number.MAX_VALUE) - (sort(b) ?? Number.MAX_VALUE);
  return steps
    .flatMap((step) => step.groups.map((group) => ({ step, group })))
    .filter(({ group }) => fits("category", JSON.stringify(group.category)) && fits("prompt", promptKey(group)))
    .map(({ step, group }) => {
      const whole = !text || holds(group.prompt, group.answer, group.instance_id);
      const samples = group.samples
        .filter((s) => fits("correctness", s.correct) && fits("truncation", s.finish_reason === "length"))
        .filter((s) => whole || holds(s.tokens.join(""), s.prompt, ...(s.segments ?? []).map(([, prompt]) => prompt), s.pred, s.feedback, s.error));
      return { step, group, samples: samples.sort(order) };
    })
    .filter(({ samples }) => samples.length)
    .sort((a, b) => isExample(b.group) - isExample(a.group) || order(a.samples[0], b.samples[0]));
}

// The chosen shade if these steps have it, or else the first that they have.
function availableShade(steps) {
  const samples = steps.flatMap((step) => step.groups.flatMap((group) => group.samples));
  const options = [...byId("shade").options];
  for (const option of options) option.disabled = option.value !== "nothing" && !samples.some((s) => s.shades[option.value]);
  const usable = options.filter((option) => !option.disabled).map((option) => option.value);
  return usable.includes(chosen("shade")) ? chosen("shade") : usable[0];
}

function showFollowed(steps) {
  const key = chosen("prompt"), isIt = (prompt) => promptKey(prompt) === key;
  byId("followed").hidden = !key;
  if (!key) return;
  const { trends } = chosenRun().prompts[steps[0]?.held_out ? "validation" : "training"];
  const listed = Object.values(trends).flatMap(({ prompts }) => prompts).find(isIt);
  const here = steps.filter((step) => step.groups.some(isIt)), prompt = listed ?? here[0]?.groups.find(isIt);
  const id = /^\w[\w.-]*$/.test(prompt?.instance_id ?? "") ? prompt.instance_id : "ID";
  const command = `\`glassloop show RUN_DIR --instance ${id}${steps[0]?.held_out ? " --eval" : ""}\``;
  const name = prompt ? `Only row ${prompt.instance_id} of ${prompt.source}` : "Only one prompt";
  const count = listed ? `${here.length} of its ${counted(listed.seen, "step")}` : counted(here.length, "step");
  byId("followed").replaceChildren(
    `${name}, at ${count}. `, ...prose(`${command} prints every step. `), link({ prompt: "", groups: "" }, "Show all prompts"),
  );
}

function showGroups() {
  const { steps, key, remark } = chosenSteps(), matches = matchingGroups(steps), shade = availableShade(steps);
  const count = matches.reduce((sum, { samples }) => sum + samples.length, 0), limit = Number(chosen("groups")) || PAGE;
  byId("step").dataset.shown = key;
  byId("shade").dataset.shown = shade;
  const shading = SHADES[shade] && `Shaded by ${SHADES[shade].about}.`;
  byId("matching").textContent = [remark, `${counted(count, "sample")} in ${counted(matches.length, "group")}.`, shading].filter(Boolean).join(" ");
  byId("groups").replaceChildren(...matches.slice(0, limit).map((match) => groupCard(match, shade)));
  for (const prompt of byId("groups").querySelectorAll(".prompt")) prompt.scrollTop = prompt.scrollHeight;
  const cited = byId("groups").querySelector(".cited");
  cited?.parentElement.scrollTo({ left: cited.offsetLeft - cited.parentElement.offsetLeft });
  byId("more").hidden = matches.length <= limit;
  byId("more").onclick = () => change({ groups: limit + PAGE });
  showFollowed(steps);
}

function showSteps() {
  const { steps, left_out: leftOut } = chosenRun();
  const label = (step) => `${step.held_out ? "validation at " : ""}${step.step}` +
    (step.groups.length < step.of ? ` (${step.groups.length} of ${step.of} groups)` : "");
  const every = [...EVERY].filter(([key]) => steps.some((step) => step.held_out === (key === "validations")));
  byId("step").replaceChildren(
    ...every.map(([key, name]) => new Option(name, key)), ...steps.map((step) => new Option(label(step), stepKey(step))),
  );
  byId("left-out").replaceChildren(...prose(leftOut));
}

if (withFolders.length) {
  // The categories are those of all runs, so that the choice stays when the run changes.
  const categories = new Set(withFolders.flatMap((run) => run.steps.flatMap((step) => step.groups.map((group) => group.category))));
  byId("category").append(...[...categories].sort().map((name) => new Option(clipped(name ?? "none"), JSON.stringify(name))));
  byId("sort").append(...Object.keys(SORTS).map((name) => new Option(name)));
  whenChanged(["run"], showSteps);
  whenChanged(["run", "step", "shade", "search", ...Object.keys(NO_FILTERS)], showGroups);
}
