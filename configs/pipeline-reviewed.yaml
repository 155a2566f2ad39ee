#   swarm-ray run task.json --pipeline configs/pipeline-reviewed.yaml
description: Your own tasks, then the tests beside a review, and up to three rounds of fixes.
phases:
  - {name: baseline, step: baseline}
  - {name: work, step: execute}
  - {name: tests, step: gate}
  - {name: review, step: review, beside: true, artifact: review.json}
  - {name: fix, step: fix, mends: [tests, review], rounds: 3}
  - {name: lessons, step: lessons}
  - {name: summary, step: summary}
