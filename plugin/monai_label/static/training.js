// The training dialog: starting a job, its state, and the candidate's comparison with the active model.
import * as api from "./api.js";
import { $, capitalise, showMessage } from "./dom.js";
import { sendWithSession } from "./session.js";

const dialog = $("#training");
const startButton = $("#start-training");

const createElement = (name, textContent) => Object.assign(document.createElement(name), { textContent });

function createRow(cellName, texts) {
  const row = document.createElement("tr");
  row.append(...texts.map((text) => createElement(cellName, text)));
  return row;
}

/** Returns a short and a full description of a job's `status`, which is empty if there has been no job. */
function describeStatus({ state, number, validated, active, message, started_by: startedBy, started_at: startedAt }) {
  const startTime = new Date(startedAt).toLocaleTimeString([], { timeStyle: "short" });
  switch (state) {
    case "running":
      return ["Training is running", `Training is running, started by ${startedBy} at ${startTime}. You can go on labelling.`];
    case "failed":
      return ["Training failed", `Training failed. ${message}`];
    case "done":
      if (active) return [`Candidate ${number} is active`, `Candidate ${number} is now the active model (${validated ? "validated" : "research only"}).`];
      return [
        `Candidate ${number} is ready`,
        `Candidate ${number} is ready (${validated ? "validated" : "research only"}). To activate it, run: antrum model activate ${number}`,
      ];
    default:
      return ["No training yet", "No candidate has been trained since the service started. Training uses every label and review."];
  }
}

export function renderTrainingStatus(status) {
  [$("#training-summary").textContent, $("#training-state").textContent] = describeStatus(status);
  $("#training-state").classList.toggle("error", status.state === "failed");
  startButton.disabled = status.state === "running";
  const { summary = "", columns = [], rows = [], warnings = [] } = status.comparison ?? {};
  $("#comparison-summary").textContent = summary;
  $("#comparison").hidden = !rows.length;
  $("#comparison thead").replaceChildren(createRow("th", ["", ...columns]));
  $("#comparison tbody").replaceChildren(...rows.map(([title, ...cells]) => createRow("td", [capitalise(title), ...cells])));
  $("#comparison-warnings").replaceChildren(...warnings.map((warning) => createElement("li", warning)));
}

/** `refreshInfo` is called when the dialog opens and after an attempt to start a job. */
export function bindTrainingDialog(user, refreshInfo) {
  startButton.hidden = !user.can_train;
  $("#training-permission").hidden = user.can_train;
  $("#close-training").addEventListener("click", () => dialog.close());
  $("#open-training").addEventListener("click", () => {
    showMessage($("#training-error"), "");
    dialog.showModal();
    refreshInfo();
  });
  startButton.addEventListener("click", async () => {
    startButton.disabled = true;
    try {
      renderTrainingStatus(await sendWithSession(api.startTraining));
      showMessage($("#training-error"), "");
    } catch (error) {
      startButton.disabled = false;
      showMessage($("#training-error"), `Not started. ${error.message}`);
    }
    refreshInfo();
  });
}
