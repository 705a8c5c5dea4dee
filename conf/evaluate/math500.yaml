# Competition maths: HuggingFaceH4/MATH-500.
path: HuggingFaceH4/MATH-500
config: null
split: test
