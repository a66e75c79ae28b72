"""What a client does with scikit-learn, Keras and XGBoost.

Each has a module that describes its calls as `uses.Use`. None is imported here: each is hooked once the app has it.
"""
