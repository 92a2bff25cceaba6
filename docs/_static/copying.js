// sphinx-copybutton drops the last newline, so that a second pasted block would continue the line.
// Python also gets an empty line, which at a prompt ends a `for`, `def` or `with`.
document.addEventListener(
  "click",
  (click) => {
    const button = click.target.closest("button.copybtn");
    if (!button) return;
    const ending = button.closest(".highlight-default, .highlight-pycon, .highlight-python")
      ? "\n\n"
      : "\n";
    // The button copies from a text area of its own.
    const endTheText = (copy) => {
      copy.clipboardData.setData("text/plain", copy.target.value.trimEnd() + ending);
      copy.preventDefault();
    };
    document.addEventListener("copy", endTheText, { once: true });
    setTimeout(() => document.removeEventListener("copy", endTheText));
  },
  { capture: true },
);
