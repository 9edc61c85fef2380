add_python_test(layout test_layout)
