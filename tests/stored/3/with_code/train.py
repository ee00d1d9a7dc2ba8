import keras

photos = keras.utils.image_dataset_from_directory("photos", image_size=(16, 16))
model = keras.models.load_model("untrained.keras")
model.fit(photos.map(lambda images, labels: (images / 255, labels)), epochs=3)
