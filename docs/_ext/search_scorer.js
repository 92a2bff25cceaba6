// Sphinx's weights for search results, but for objNameMatch and score.
var Scorer = {
  // An entry of exactly this name comes before any page or section that has it in its title.
  objNameMatch: 20,
  objPartialMatch: 6,
  objPrio: { 0: 15, 1: 5, 2: -5 },
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,

  // Among entries of one name, a method of Tensor is first, and the table of an operator last.
  score: ([page, title, anchor, description, score, file, kind]) => {
    if (kind !== "object") return score;
    if (title.startsWith("globaltensor.Tensor.")) return score + 1;
    return title.startsWith("globaltensor.") ? score : score - 1;
  },
};
