"""A few fixed sentences, on which a model can be measured without reading anybody's data.

Never change them: a stored classifier's run rebuilds its starting head from them.
"""

SENTENCES = (
    "Thanks.",
    "where is it",
    "The train leaves at nine.",
    "a red door on the left",
    "I could not find my keys, so I walked.",
    "Prices rose by 3% in March, the report said.",
    "this works well enough for now",
    "Why does the engine stop when it rains?",
    "not what we had hoped for",
    "She planted beans and onions behind the house last spring.",
    "Please send the form again",
    "an old song about the sea",
    "We loved it!",
    "He was late, tired and angry.",
    "click save to keep your changes",
    "Water boils at a lower temperature on a mountain.",
)
