// A port of captiond's beam_search.py for the default options only. One beam is greedy search.

// Return the `topK` [token, logprob] pairs of one row of logits, in descending order.
function computeTopLogprobs({ data, dims }, row, { suppressedTokenIds, topK }) {
  const logits = data.subarray(row * dims.at(-1), (row + 1) * dims.at(-1)), topLogits = [];
  for (const token of suppressedTokenIds) logits[token] = -Infinity;
  logits.forEach((logit, token) => {
    if (logit <= (topLogits[topK - 1]?.[1] ?? -Infinity)) return;
    topLogits.push([token, logit]);
    topLogits.sort((left, right) => right[1] - left[1]).splice(topK);
  });
  const maxLogit = topLogits[0][1];
  const logSumExp = maxLogit + Math.log(logits.reduce((sum, logit) => sum + Math.exp(logit - maxLogit), 0));
  return topLogits.map(([token, logit]) => [token, logit - logSumExp]);
}

// Return whether appending `token` repeats an n-gram of `ngramSize` tokens.
// A null `ngramSize` bans repeated trigrams, and unigrams and bigrams that repeat adjacently.
function isBannedToken(tokens, token, ngramSize) {
  if (ngramSize === null)
    return token === tokens.at(-1) || (token === tokens.at(-2) && tokens.at(-1) === tokens.at(-3)) || isBannedToken(tokens, token, 3);
  const ngram = [...tokens, token].slice(-ngramSize);
  return ngramSize > 0 && tokens.some((_, start) => ngram.every((ngramToken, offset) => ngramToken === tokens[start + offset]));
}

// Drop the last word of `text` if `nextPiece` would continue it, then any trailing connectives.
function truncateAtWord(text, nextPiece, trailingConnective) {
  if (/^[\p{L}\p{N}'\ufffd-]/u.test(nextPiece)) text = text.slice(0, Math.max(0, text.lastIndexOf(" "))) || text;
  for (let trimmed; (trimmed = text.replace(RegExp(trailingConnective), "")) && trimmed !== text;) text = trimmed;
  return text.replace(/\ufffd+$/, "");
}

const compareScores = (left, right) => right.score - left.score;

// `logits` is the prefill output. `decodeStep(tokens, parents)` returns the next step's logits.
export async function runBeamSearch(logits, decodeStep, config, numBeams, maxTokens) {
  const detokenize = tokens => new TextDecoder().decode(
    Uint8Array.from(tokens.map(token => config.tokenBytes[token]).join(""), character => character.charCodeAt(0)));
  const hypotheses = [];
  let beams = [{ tokens: [], score: 0 }];
  while (true) {
    // An expansion without a `token` ends its beam.
    const expansions = beams.flatMap(({ tokens, score }, parent) => {
      let canEnd = detokenize(tokens).trim() !== "";
      const topLogprobs = computeTopLogprobs(logits, parent, config), allowedExpansions = [];
      for (const [token, logprob] of topLogprobs) {
        if (config.eosTokenIds.includes(token)) {
          if (canEnd) allowedExpansions.push({ parent, score: score + logprob });
          canEnd = false;
        } else if (!isBannedToken(tokens, token, config.noRepeatNgram) || /^\d+$/.test(detokenize([token]))) {
          allowedExpansions.push({ parent, token, score: score + logprob });
        }
      }
      return allowedExpansions.length ? allowedExpansions : [{ parent, score: score + topLogprobs.at(-1)[1] }];
    }).sort(compareScores);
    const nextBeams = [], finishedParents = new Set();
    for (const { parent, token, score } of expansions) {
      if (finishedParents.has(parent)) continue;
      const { tokens } = beams[parent], hasToken = token !== undefined;
      if (tokens.length === maxTokens) finishedParents.add(parent);
      if (hasToken && tokens.length < maxTokens) nextBeams.push({ tokens: [...tokens, token], score, parent });
      else hypotheses.push({
        truncated: hasToken,
        text: hasToken ? truncateAtWord(detokenize(tokens), detokenize([token]), config.trailingConnective) : detokenize(tokens),
        score: (hasToken ? beams[parent].score : score) / Math.max(1, tokens.length) ** config.lengthPenalty,
      });
      if (nextBeams.length + hypotheses.length === numBeams) break;
    }
    beams = nextBeams;
    if (!beams.length) break;
    logits = await decodeStep(beams.map(beam => beam.tokens.at(-1)), beams.map(beam => beam.parent));
  }
  let { text, truncated } = hypotheses.sort(compareScores)[0];
  text = text.replaceAll("**", "").replace(/[\p{C}\p{Z}]+/gu, " ").trim();
  if (config.needsPunctuation) text = text.replace(/^./u, character => character.toUpperCase()) + (truncated ? "" : ".");
  return { text, truncated };
}
